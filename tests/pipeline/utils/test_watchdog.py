import signal
import time

from pipeline.utils.watchdog import enforce_timeout, send_heartbeat


def test_heartbeat_restarts_the_alarm_and_exit_cancels_it():
    with enforce_timeout(100):
        time.sleep(0.2)
        remaining_seconds, _ = signal.getitimer(signal.ITIMER_REAL)
        send_heartbeat()
        assert signal.getitimer(signal.ITIMER_REAL)[0] > remaining_seconds
    assert signal.getitimer(signal.ITIMER_REAL)[0] == 0
