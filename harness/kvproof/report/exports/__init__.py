"""A run record in the formats that CI services read."""
