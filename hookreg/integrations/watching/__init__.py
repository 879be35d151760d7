"""`hookreg watch`: the guards around a script that knows nothing of them."""
