"""The contracts, what a fit returns, and how results are shown."""
