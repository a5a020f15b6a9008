"""Every pass over the rows, each defined in NumPy. Other back ends register their own versions."""
