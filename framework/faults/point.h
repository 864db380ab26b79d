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
// code under test. Any thread may call it, and no other rank need. It blocks
// only while a fault or a schedule holds it up.
void FaultPoint(std::string_view name);

}  // namespace lockstep

#endif  // LOCKSTEP_FAULTS_POINT_H_
