"""Label assigners, which select the cells that must predict each object."""
