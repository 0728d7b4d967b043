"""Results to Plotly figures, notebook output and HTML pages."""
