"""Models that were written from their papers, for the notebook on porting."""
