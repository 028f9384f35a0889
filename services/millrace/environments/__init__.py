"""Tools, environments and programs, as the child processes that run them call them."""
