"""What is submitted, frozen: uploads by their hashes, hub addresses by their commits."""
