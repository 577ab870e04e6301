#ifndef TVMDEPLOY_BASE_FILE_H_
#define TVMDEPLOY_BASE_FILE_H_

#include <string>

#include "base/memory.h"
#include "tvmdeploy/bytes.h"

namespace tvmdeploy {

// Owns a file descriptor. A negative one stands for none.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() { Reset(); }

  int get() const { return descriptor_; }
  bool is_open() const { return descriptor_ >= 0; }

  // Closes the file and takes another. Like WriteAll, it returns false and sets errno on failure.
  bool Reset(int descriptor = -1);
  [[nodiscard]] bool WriteAll(ByteSpan bytes) const;

 private:
  int descriptor_;
};

// A whole regular file, mapped read-only. Pages come in on first use: populating them up front was
// measured to be no faster, and it would read the parts of an embedding table that no run touches.
class MappedFile {
 public:
  // `role` says in an error what the file is for, as in "input file".
  MappedFile(const std::string& path, const char* role);

  ByteSpan bytes() const { return {static_cast<const uint8_t*>(mapping_.get()), size_}; }

 private:
  Mapping mapping_;
  size_t size_ = 0;
};

// A file that appears under its name only when it is complete. Devices and pipes cannot be
// replaced, so they are written directly.
class AtomicFile {
 public:
  // Throws what the constructor would, and leaves nothing behind.
  static void CheckWritable(const std::string& path);

  explicit AtomicFile(const std::string& path);
  // Discards the content unless it was committed.
  ~AtomicFile();

  void Write(ByteSpan bytes);
  void Commit();

 private:
  std::string path_;
  std::string temporary_path_;
  FileDescriptor file_;
};

// The start of a file in /proc or /sys, or nothing if it cannot be read.
std::string ReadSystemFile(const std::string& path);

}  // namespace tvmdeploy

#endif  // TVMDEPLOY_BASE_FILE_H_
