"""What the sites agree on: the study, its plan and formulas; and a site's mapping to it."""
