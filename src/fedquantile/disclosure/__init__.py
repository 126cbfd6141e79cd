"""All that may leave a site, and the policy, log and sheet that guard it."""
