"""What a fit produces: coordinates, terms, their posterior, and the region that data support."""
