"""Pure functions of a trial. Each yields what it found, then what it can vouch for."""
