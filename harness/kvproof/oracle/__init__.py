"""What is due from any scenario, in exact arithmetic or with a derived error bound. It shares no code with kvref."""
