"""A run on several devices: who the processes are, which rows each has, and how they are started."""
