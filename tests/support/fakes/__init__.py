"""Stand-ins for hardware and vendor libraries that the machine may lack."""
