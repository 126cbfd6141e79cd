"""The models that sites lend, and what a target builds from them."""
