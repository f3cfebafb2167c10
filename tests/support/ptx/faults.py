class Fault(Exception):
    """The kernel did what a card would punish, or leave undefined."""


class Unsupported(NotImplementedError):
    """The executor does not model this instruction, or this form of it."""


def require(condition, what):
    if not condition:
        raise Unsupported(what)
