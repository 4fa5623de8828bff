"""`paddle-rl selftest`: proves the product on the machine that it runs on, with a tiny model of its own."""
