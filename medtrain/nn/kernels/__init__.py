"""Layers that give what torch's own give, by a faster way on each kind of device."""
