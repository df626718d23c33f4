"""What every stage shares: errors, reading Relay graphs, and making passes."""
