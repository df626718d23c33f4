"""Finding the groups of Relay operators that each become one kernel."""
