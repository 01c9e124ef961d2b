"""Every independent fault: after each, the port is mended or given the reference's value there, and run again."""
