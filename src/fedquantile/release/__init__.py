"""The only way out of a site: the policy, the screen, the messages and their log."""
