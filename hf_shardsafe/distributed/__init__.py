"""The rank, the world size and the job's store."""
