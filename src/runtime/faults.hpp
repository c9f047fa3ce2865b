// What kernels report of their run-time checks. Each thread has words of its own, so the Error goes
// to the thread that made the call. One that nobody collects is reported when the process ends.
#pragma once

#include "device/device.hpp"

namespace warpfuse {

/// Where the kernels that this thread queues on the device report. Made on first use.
Faults& faults_of_thread(Device& device);

/// Throws, once, if a check has failed in a kernel that this thread queued on the device. Only then
/// does it wait for `stream`, so that a kernel still running there does not report the same again.
void raise_fault(Device& device, Stream stream = nullptr);
/// The same after a wait, for one device or else for all, and also for the threads that share.
void collect_faults(const Device* device = nullptr);

/// Says that this thread makes calls for others, as those of a framework's backward pass do. Any
/// thread may then collect its faults.
void share_faults();

}  // namespace warpfuse
