// Names a place in your code at which a test can inject a fault, and at which
// exploration holds ranks back.
//
//   WriteShard(path);
//   lockstep::FaultPoint("shard written");
//   WriteIndex(path);

#ifndef LOCKSTEP_FAULTS_POINT_H_
#define LOCKSTEP_FAULTS_POINT_H_

#include <string_view>

namespace lockstep {

// Needs no GoogleTest and does nothing outside a rank, so it can stay in the
// code under test. Any thread may call it, and other ranks do not have to. It
// blocks only while an injected fault or a schedule delays it.
void FaultPoint(std::string_view name);

}  // namespace lockstep

#endif  // LOCKSTEP_FAULTS_POINT_H_
