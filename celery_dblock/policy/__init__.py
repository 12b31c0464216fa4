"""The rules for who may start, and when. Start with `model` for the words, and `admit` for the decision.

Every rule is a pure function of a lock's record and the time. None touches a store, a clock or a message. Times and
durations are whole microseconds, by the store's clock.
"""
