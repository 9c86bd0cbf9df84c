"""The checks: each builds scenarios, and a pure judge holds their histories to the oracle. None knows a framework."""
