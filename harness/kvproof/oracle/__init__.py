"""Any scenario's expected values, in exact arithmetic or with a derived error bound. It shares no code with kvref."""
