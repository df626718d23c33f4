"""What partitioning and simplifying gain, and how their time grows."""
