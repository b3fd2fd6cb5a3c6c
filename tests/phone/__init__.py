"""A phone for the tests: adb's device side on loopback, and a runner that uses the emulator."""
