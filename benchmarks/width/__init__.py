"""Every public function of every model, on inputs that nothing was tuned to, beside its peers."""
