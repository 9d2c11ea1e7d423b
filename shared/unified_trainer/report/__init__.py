"""One HTML page about runs and experiments: `reading` gathers, `plots` draws, and `page` writes."""
