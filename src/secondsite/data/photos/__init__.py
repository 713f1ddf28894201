"""Sites of photographs: their label files, their pixels, and copies among them."""
