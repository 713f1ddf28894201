"""Read sites of photographs: their label files, their pixels, and the copies among them."""
