"""From what the user names to instances, and the ways to read, write and send them."""
