"""Running a network's branches in fewer, better stages (after IOS: Ding et al., 2021)."""
