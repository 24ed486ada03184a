"""Reading and writing action lists and spreadsheet tables."""
