import signal


def heed_ctrl_c():
    """A child's `preexec_fn`. Tests that run in the background pass on an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
