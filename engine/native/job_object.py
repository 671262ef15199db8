"""Windows's way to end a process with all that it starts, however its parent ends."""

import ctypes
import sys

if sys.platform == "win32":
    from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID

    _EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
    _KILL_ON_JOB_CLOSE = 0x2000
    _SET_QUOTA_AND_TERMINATE = 0x0101  # the rights to a process that a job needs

    class _ExtendedLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64 bits. Only its flags are used."""

        _fields_ = [("time_limits", ctypes.c_int64 * 2), ("flags", DWORD), ("other_limits", ctypes.c_uint64 * 15)]

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _create = ctypes.WINFUNCTYPE(HANDLE, LPVOID, LPVOID, use_last_error=True)(("CreateJobObjectW", _kernel))
    _set_limits = ctypes.WINFUNCTYPE(BOOL, HANDLE, DWORD, LPVOID, DWORD, use_last_error=True)(
        ("SetInformationJobObject", _kernel)
    )
    _open_process = ctypes.WINFUNCTYPE(HANDLE, DWORD, BOOL, DWORD, use_last_error=True)(("OpenProcess", _kernel))
    _assign = ctypes.WINFUNCTYPE(BOOL, HANDLE, HANDLE, use_last_error=True)(("AssignProcessToJobObject", _kernel))
    _close = ctypes.WINFUNCTYPE(BOOL, HANDLE)(("CloseHandle", _kernel))

    def _checked(result: int | None) -> int:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    class JobObject:
        """A process and those that it starts from now on. They end on `close`, or when this process ends."""

        def __init__(self, pid: int) -> None:
            self._handle = _checked(_create(None, None))
            limits = _ExtendedLimits(flags=_KILL_ON_JOB_CLOSE)
            _checked(_set_limits(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)))
            inheritable = False
            process = _checked(_open_process(_SET_QUOTA_AND_TERMINATE, inheritable, pid))
            try:
                _checked(_assign(self._handle, process))
            finally:
                _close(process)

        def close(self) -> None:
            _close(self._handle)
