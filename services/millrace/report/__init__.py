"""Reports over one run or many: curves, tables and samples."""
