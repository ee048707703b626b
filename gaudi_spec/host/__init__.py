"""What the process has from its machine: files, memory, a terminal and a launcher's environment."""
