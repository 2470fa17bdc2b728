// Reporting a bad index to the host.
#pragma once
#include "shared/view.cuh"

DEVICE void report(const View& status, u32 tensor, int index) { atomicMax(&status.at<u32>(tensor), ~u32(index)); }
