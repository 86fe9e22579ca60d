"""Models as float operators with encodings on their edges: reading, structure, edits, writing."""
