"""`ebbtide tune`: finds the settings that suit a workload, by running it."""
