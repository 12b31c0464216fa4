"""The ``dblock`` fixture, in a user's own pytest run."""

import pytest

pytestmark = pytest.mark.oldest


def test_the_fixture_is_found_by_pytest_and_is_fresh_for_each_test(pytester):
    pytester.makepyfile("""
        import pytest
        from celery import Celery
        from celery_dblock import SingletonTask

        app = Celery(broker="amqp://")

        @app.task(base=SingletonTask, lock_interval=600)
        def bill():
            return "billed"

        @pytest.mark.parametrize("turn", [1, 2])
        def test_bill(dblock, turn):
            assert bill() == "billed"
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
