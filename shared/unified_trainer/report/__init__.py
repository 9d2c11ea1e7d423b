"""One HTML page about runs and experiments: `reading` gathers, `scores` tabulates, and `page` writes."""
