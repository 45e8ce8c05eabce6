"""Every public function, on every kind of input and at several sizes."""
