"""Operator scheduling: merges sibling layers and runs branches concurrently (after IOS: Ding et al., 2021)."""
