#include "npz/zip.h"

#include <algorithm>

#include "base/byte_reader.h"
#include "base/crc32.h"
#include "base/text.h"
#include "npz/inflate.h"

namespace tvmdeploy {
namespace {

constexpr uint32_t kLocalHeaderMagic = 0x04034b50;
constexpr uint32_t kDirectoryEntryMagic = 0x02014b50;
constexpr uint32_t kEndMagic = 0x06054b50;
constexpr uint32_t kZip64EndMagic = 0x06064b50;
constexpr uint32_t kZip64LocatorMagic = 0x07064b50;
constexpr size_t kEndSize = 22;
constexpr size_t kZip64LocatorSize = 20;

constexpr uint16_t kZip64Version = 45;
constexpr uint16_t kZip64ExtraId = 1;
constexpr uint32_t kSeeZip64 = 0xffffffff;
constexpr uint16_t kEncryptedFlag = 1;
constexpr uint16_t kUtf8Flag = 1 << 11;
constexpr uint16_t kStored = 0;
constexpr uint16_t kDeflated = 8;

struct Directory {
  uint64_t count;
  uint64_t offset;
};

void ExpectMagic(ByteReader& reader, uint32_t magic) {
  if (reader.Read<uint32_t>() != magic) Malformed("its ZIP directory is damaged");
}

// The end record is followed only by a comment of up to 65,535 bytes.
size_t FindEndRecord(ByteSpan archive) {
  for (size_t comment = 0; comment <= 0xffff && kEndSize + comment <= archive.size; ++comment) {
    const uint8_t* record = archive.data + archive.size - kEndSize - comment;
    if (LoadUnaligned<uint32_t>(record) == kEndMagic &&
        LoadUnaligned<uint16_t>(record + kEndSize - 2) <= comment) {
      return record - archive.data;
    }
  }
  Malformed(StartsWith(archive.text(), "PK") ? "it is truncated" : "it is not a ZIP archive");
}

Directory FindDirectory(ByteSpan archive) {
  const size_t end = FindEndRecord(archive);
  if (end >= kZip64LocatorSize) {
    ByteReader locator(archive, end - kZip64LocatorSize);
    if (locator.Read<uint32_t>() == kZip64LocatorMagic) {
      locator.Skip(4);  // Disk.
      ByteReader record(archive, locator.Read<uint64_t>());
      ExpectMagic(record, kZip64EndMagic);
      record.Skip(28);  // Size, versions, disks and this disk's count.
      const auto count = record.Read<uint64_t>();
      record.Skip(8);  // The directory's size.
      return {count, record.Read<uint64_t>()};
    }
  }
  ByteReader record(archive, end + 10);
  const auto count = record.Read<uint16_t>();
  record.Skip(4);  // The directory's size.
  return {count, record.Read<uint32_t>()};
}

ByteSpan FindZip64Extra(ByteSpan extras) {
  for (ByteReader reader(extras); reader.remaining() >= 4;) {
    const auto id = reader.Read<uint16_t>();
    const ByteSpan content = reader.Take(reader.Read<uint16_t>());
    if (id == kZip64ExtraId) return content;
  }
  return {};
}

// The sizes come from the directory, because a local header written to a pipe has none.
ByteSpan FindContent(ByteSpan archive, uint64_t header_offset, uint64_t stored_size) {
  ByteReader reader(archive, header_offset);
  ExpectMagic(reader, kLocalHeaderMagic);
  reader.Skip(22);
  const size_t name_size = reader.Read<uint16_t>();
  reader.Skip(name_size + reader.Read<uint16_t>());
  return reader.Take(stored_size);
}

ZipMember ReadDirectoryEntry(ByteSpan archive, ByteReader& reader) {
  ZipMember member{};
  ExpectMagic(reader, kDirectoryEntryMagic);
  reader.Skip(4);  // Versions.
  const auto flags = reader.Read<uint16_t>();
  const auto method = reader.Read<uint16_t>();
  reader.Skip(4);  // Time and date.
  member.crc32 = reader.Read<uint32_t>();
  uint64_t stored_size = reader.Read<uint32_t>();
  member.size = reader.Read<uint32_t>();
  const auto name_size = reader.Read<uint16_t>();
  const auto extras_size = reader.Read<uint16_t>();
  const auto comment_size = reader.Read<uint16_t>();
  reader.Skip(8);  // Disk and attributes.
  uint64_t offset = reader.Read<uint32_t>();
  member.name = reader.Take(name_size).text();
  ByteReader zip64(FindZip64Extra(reader.Take(extras_size)));
  reader.Skip(comment_size);
  for (uint64_t* field : {&member.size, &stored_size, &offset}) {
    if (*field == kSeeZip64) *field = zip64.Read<uint64_t>();
  }

  if (flags & kEncryptedFlag) Malformed(Quote(member.name), " is encrypted");
  if (method != kStored && method != kDeflated) {
    Malformed(Quote(member.name), " is compressed with method ", method, ", not deflate");
  }
  member.is_deflated = method == kDeflated;
  if (!member.is_deflated && member.size != stored_size) Malformed("its ZIP directory is damaged");
  member.stored = FindContent(archive, offset, stored_size);
  return member;
}

// The little-endian bytes of the fields, each as wide as its type.
template <class... Fields>
std::string Pack(Fields... fields) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&fields), sizeof(fields)), ...);
  return bytes;
}

}  // namespace

ByteSpan ZipMember::Read(size_t limit, Buffer& storage) const {
  ByteSpan content{stored.data, static_cast<size_t>(std::min<uint64_t>(limit, size))};
  if (is_deflated) {
    storage = Buffer(content.size);
    Inflate(stored, storage.data(), content.size);
    content = storage.bytes();
  }
  if (content.size == size && Crc32(content) != crc32) Malformed("its checksum is wrong");
  return content;
}

std::vector<ZipMember> ReadZip(ByteSpan archive) {
  const Directory directory = FindDirectory(archive);
  if (directory.count > kMaxZipMembers) Malformed("it has more than ", kMaxZipMembers, " members");
  ByteReader reader(archive, directory.offset);
  std::vector<ZipMember> members;
  while (members.size() < directory.count) members.push_back(ReadDirectoryEntry(archive, reader));
  return members;
}

void ZipWriter::Add(const std::string& name, ByteSpan head, ByteSpan body) {
  if (name.size() > 0xffff) {
    Fail(ErrorKind::kBadInput, "The name ", Quote(name),
         " is too long for an npz file. Rename it in the model.");
  }
  const uint64_t size = uint64_t{head.size} + body.size;
  constexpr uint16_t kMidnight = 0,
                     kNewYear1980 = 0x21;  // Fixed, so equal outputs are equal files.
  const std::string shared =
      Pack(kZip64Version, kUtf8Flag, kStored, kMidnight, kNewYear1980, Crc32(body, Crc32(head)),
           kSeeZip64, kSeeZip64, static_cast<uint16_t>(name.size()));

  const std::string local_extra = Pack(kZip64ExtraId, uint16_t{16}, size, size);
  const std::string header =
      Concat(Pack(kLocalHeaderMagic), shared, Pack(static_cast<uint16_t>(local_extra.size())), name,
             local_extra, head.text());
  file_.Write(AsBytes(header));
  file_.Write(body);

  const std::string extra = Pack(kZip64ExtraId, uint16_t{24}, size, size, written_);
  const std::string no_comment_disk_or_attributes(10, '\0');
  directory_ += Concat(Pack(kDirectoryEntryMagic, kZip64Version), shared,
                       Pack(static_cast<uint16_t>(extra.size())), no_comment_disk_or_attributes,
                       Pack(kSeeZip64), name, extra);
  written_ += header.size() + body.size;
  ++member_count_;
}

void ZipWriter::Finish() {
  const uint64_t directory_size = directory_.size();
  constexpr uint32_t kFirstDisk = 0, kDiskCount = 1;
  constexpr uint64_t kZip64EndRestSize = 44;
  constexpr uint16_t kCountInZip64 = 0xffff, kCommentSize = 0;
  directory_ += Pack(kZip64EndMagic, kZip64EndRestSize, kZip64Version, kZip64Version, kFirstDisk,
                     kFirstDisk, member_count_, member_count_, directory_size, written_);
  directory_ += Pack(kZip64LocatorMagic, kFirstDisk, written_ + directory_size, kDiskCount);
  directory_ +=
      Pack(kEndMagic, kFirstDisk, kCountInZip64, kCountInZip64, kSeeZip64, kSeeZip64, kCommentSize);
  file_.Write(AsBytes(directory_));
}

}  // namespace tvmdeploy
