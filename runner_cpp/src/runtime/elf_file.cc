#include "runtime/elf_file.h"

#include <elf.h>

#include <algorithm>
#include <map>
#include <type_traits>

#include "base/byte_reader.h"
#include "base/text.h"
#include "runtime/cpu_features.h"

namespace tvmdeploy {
namespace {

constexpr bool k64Bit = sizeof(void*) == 8;
using FileHeader = std::conditional_t<k64Bit, Elf64_Ehdr, Elf32_Ehdr>;
using ProgramHeader = std::conditional_t<k64Bit, Elf64_Phdr, Elf32_Phdr>;
using SymbolEntry = std::conditional_t<k64Bit, Elf64_Sym, Elf32_Sym>;

struct Abi {
  int machine;
  // Relocation types.
  size_t absolute, global_data, jump_slot, relative;
};
#if defined(__x86_64__)
constexpr Abi kAbi{EM_X86_64, R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT,
                   R_X86_64_RELATIVE};
#elif defined(__aarch64__)
constexpr Abi kAbi{EM_AARCH64, R_AARCH64_ABS64, R_AARCH64_GLOB_DAT, R_AARCH64_JUMP_SLOT,
                   R_AARCH64_RELATIVE};
#else
constexpr Abi kAbi{EM_ARM, R_ARM_ABS32, R_ARM_GLOB_DAT, R_ARM_JUMP_SLOT, R_ARM_RELATIVE};
#endif

// Small enough that sums of addresses and sizes cannot overflow on a 32-bit device.
constexpr size_t kMaxMemory = 1 << 30;
constexpr size_t kMaxSegments = 16;
constexpr size_t kMaxNameBytes = 4096;
constexpr size_t kHardFloatFlag = 0x400;

constexpr struct {
  size_t tag;
  const char* meaning;
} kRefusedTags[] = {
    {DT_INIT, "constructors"},
    {DT_INIT_ARRAYSZ, "constructors"},
    {DT_TEXTREL, "relocations in its code"},
    {k64Bit ? DT_REL : DT_RELA, "relocations in a foreign format"},
    // DT_RELR and Android's three kinds, which older headers do not name.
    {36, "packed relocations"},
    {0x6fffe000, "packed relocations"},
    {0x6000000f, "packed relocations"},
    {0x60000011, "packed relocations"},
};

[[noreturn]] void Unsupported(const char* feature) {
  Malformed("it has ", feature, ", which the static runner does not support");
}

class ElfParser {
 public:
  explicit ElfParser(ByteSpan image) : image_(image) {}

  ElfFile Parse() {
    const FileHeader header = ReadHeader();
    file_.soft_float = !k64Bit && (header.e_flags & kHardFloatFlag) == 0;
    ByteReader reader(image_, header.e_phoff);
    for (int i = 0; i < header.e_phnum; ++i) {
      const auto entry = reader.Read<ProgramHeader>();
      if (entry.p_type == PT_LOAD) AddSegment(entry);
      if (entry.p_type == PT_DYNAMIC) ReadTags(Content(entry));
      if (entry.p_type == PT_TLS) Unsupported("thread-local storage");
    }
    ReadSymbols();
    ReadRelocations(k64Bit ? DT_RELA : DT_REL, k64Bit ? DT_RELASZ : DT_RELSZ);
    ReadRelocations(DT_JMPREL, DT_PLTRELSZ);
    return std::move(file_);
  }

 private:
  FileHeader ReadHeader() const {
    if (!StartsWith(image_.text(), ELFMAG)) Malformed("it is not an ELF file");
    const auto header = ByteReader(image_).Read<FileHeader>();
    if (header.e_ident[EI_CLASS] != (k64Bit ? ELFCLASS64 : ELFCLASS32) ||
        header.e_ident[EI_DATA] != ELFDATA2LSB || header.e_machine != kAbi.machine) {
      Malformed("it is not made for ", CpuArch());
    }
    if (header.e_type != ET_DYN) Malformed("it is not a shared library");
    if (header.e_phentsize != sizeof(ProgramHeader)) Malformed("its program headers are malformed");
    return header;
  }

  ByteSpan Content(const ProgramHeader& entry) const {
    return ByteReader(image_, entry.p_offset).Take(entry.p_filesz);
  }

  void AddSegment(const ProgramHeader& entry) {
    if (entry.p_vaddr > kMaxMemory || entry.p_memsz > kMaxMemory - entry.p_vaddr ||
        entry.p_filesz > entry.p_memsz || file_.segments.size() == kMaxSegments) {
      Malformed("its segments are too large or too many");
    }
    const ElfFile::Segment segment{entry.p_vaddr, entry.p_memsz, Content(entry),
                                   (entry.p_flags & PF_W) != 0, (entry.p_flags & PF_X) != 0};
    if (segment.writable && segment.executable) {
      Malformed("it has a segment that is both writable and executable");
    }
    if (!file_.segments.empty() &&
        segment.address < file_.segments.back().address + file_.segments.back().size) {
      Malformed("its segments overlap");
    }
    if (segment.size != 0) file_.segments.push_back(segment);
  }

  void ReadTags(ByteSpan section) {
    ByteReader reader(section);
    while (const auto tag = reader.Read<size_t>()) tags_[tag] = reader.Read<size_t>();
    for (const auto& refused : kRefusedTags) {
      if (tags_.count(refused.tag) != 0) Unsupported(refused.meaning);
    }
  }

  size_t Tag(size_t tag) const {
    const auto found = tags_.find(tag);
    if (found == tags_.end()) Malformed("its dynamic section lacks entry ", tag);
    return found->second;
  }

  const ElfFile::Segment& SegmentAt(size_t address, size_t size) const {
    for (const ElfFile::Segment& segment : file_.segments) {
      const size_t offset = address - segment.address;
      if (address >= segment.address && offset < segment.size && size <= segment.size - offset) {
        return segment;
      }
    }
    Malformed("it refers to an address outside its segments");
  }

  // Tables are read from the image, where no relocation can change them.
  ByteReader ReaderAt(size_t address) const {
    const ElfFile::Segment& segment = SegmentAt(address, 1);
    return ByteReader(segment.content, address - segment.address);
  }

  void ReadSymbols() {
    const std::string_view names = ReaderAt(Tag(DT_STRTAB)).Take(Tag(DT_STRSZ)).text();
    // Only the hash table says how many symbols there are: its second word.
    ByteReader hash_table = ReaderAt(Tag(DT_HASH));
    hash_table.Skip(sizeof(uint32_t));
    ByteReader reader = ReaderAt(Tag(DT_SYMTAB));
    for (auto count = hash_table.Read<uint32_t>(); count != 0; --count) {
      const auto entry = reader.Read<SymbolEntry>();
      const std::string_view rest =
          names.substr(std::min<size_t>(entry.st_name, names.size()), kMaxNameBytes);
      const size_t length = rest.find('\0');
      if (length == rest.npos) Malformed("a symbol's name does not end");
      ElfFile::Symbol symbol{rest.substr(0, length), {}, ELF64_ST_BIND(entry.st_info) == STB_WEAK};
      const int type = ELF64_ST_TYPE(entry.st_info);
      if (type > STT_SECTION) Unsupported("an indirect or thread-local symbol");
      if (entry.st_shndx != SHN_UNDEF) {
        // Linkers also define markers, such as _end, which have no type and lie past a segment.
        if (type != STT_NOTYPE) SegmentAt(entry.st_value, entry.st_size);
        symbol.address = entry.st_value;
      }
      file_.symbols.push_back(symbol);
    }
  }

  void ReadRelocations(size_t address_tag, size_t size_tag) {
    if (tags_.count(address_tag) == 0 || Tag(size_tag) == 0) return;
    ByteReader reader(ReaderAt(Tag(address_tag)).Take(Tag(size_tag)));
    while (reader.remaining() != 0) {
      ElfFile::Relocation relocation{reader.Read<size_t>(), {}, 0};
      const auto info = reader.Read<size_t>();
      if (k64Bit) relocation.addend = reader.Read<uintptr_t>();
      constexpr int kTypeBits = k64Bit ? 32 : 8;
      const size_t type = info & ((size_t{1} << kTypeBits) - 1);
      if (type == 0) continue;
      if (!SegmentAt(relocation.address, sizeof(void*)).writable) {
        Unsupported("relocations in its code");
      }
      if (type == kAbi.absolute || type == kAbi.global_data || type == kAbi.jump_slot) {
        relocation.symbol = info >> kTypeBits;
        if (*relocation.symbol >= file_.symbols.size()) Malformed("a relocation has no symbol");
      } else if (type != kAbi.relative) {
        Malformed("it has a relocation of the unsupported type ", type);
      }
      // ARMv7 keeps the addend in the word to be relocated.
      if (!k64Bit && (type == kAbi.absolute || type == kAbi.relative)) {
        relocation.addend = ReaderAt(relocation.address).Read<uintptr_t>();
      }
      file_.relocations.push_back(relocation);
    }
  }

  const ByteSpan image_;
  std::map<size_t, size_t> tags_;
  ElfFile file_;
};

}  // namespace

ElfFile ReadElf(ByteSpan image) { return ElfParser(image).Parse(); }

}  // namespace tvmdeploy
