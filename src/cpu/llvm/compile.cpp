// From a finished function to machine code: a short list of passes, then LLVM's instruction selection.
#include <llvm-c/Core.h>
#include <llvm-c/Target.h>
#include <llvm/Analysis/ScopedNoAliasAA.h>
#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Pass.h>
#include <llvm/PassInfo.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "cpu/link.h"
#include "cpu/llvm/state.h"

namespace spotweld::cpu {
namespace {

constexpr const char* kTriple = "x86_64-unknown-linux-gnu";

// LLVM would end the process after either kind of error. It is linked privately, so these handlers affect no one else.
void raise_fatal_error(void* /*user_data*/, const char* reason, bool /*crash_diagnostics*/) {
  fail(ErrorKind::Internal, "LLVM failed on a kernel: {}", reason);
}

struct RaiseErrors : llvm::DiagnosticHandler {
  bool handleDiagnostics(const llvm::DiagnosticInfo& diagnostic) override {
    if (diagnostic.getSeverity() != llvm::DS_Error) return true;
    std::string message;
    llvm::raw_string_ostream stream(message);
    llvm::DiagnosticPrinterRawOStream printer(stream);
    diagnostic.print(printer);
    fail(ErrorKind::Internal, "LLVM rejected a kernel: {}", message);
  }
};

std::unique_ptr<llvm::TargetMachine> make_machine() {
  static const llvm::Target* const x86 = [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    llvm::install_fatal_error_handler(raise_fatal_error);
    std::string problem;
    return llvm::TargetRegistry::lookupTarget(kTriple, problem);
  }();
  ensure(x86 != nullptr, "LLVM has its x86 back end");
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  // The instruction set is an attribute of each function, so one machine serves all.
  return std::unique_ptr<llvm::TargetMachine>(x86->createTargetMachine(
      kTriple, "x86-64", "", options, llvm::Reloc::PIC_, llvm::CodeModel::Small, llvm::CodeGenOptLevel::Default));
}

// LLVM's code generator, less the optional passes that find nothing in a kernel or would undo its selects. Most of
// their cost is in the analyses that they ask for. A name that a later LLVM lacks does no harm.
class LeanPasses : public llvm::legacy::PassManager {
 public:
  void add(llvm::Pass* pass) override {
    static constexpr auto kNeedless = std::to_array<std::string_view>({"mergeicmps",
                                                                       "expand-memcmp",
                                                                       "consthoist",
                                                                       "replace-with-veclib",
                                                                       "partially-inline-libcalls",
                                                                       "tlshoist",
                                                                       "interleaved-access",
                                                                       "x86-partial-reduction",
                                                                       "x86-domain-reassignment",
                                                                       "early-tailduplication",
                                                                       "stack-coloring",
                                                                       "early-ifcvt",
                                                                       "machine-combiner",
                                                                       "x86-cmov-conversion",
                                                                       "x86-cf-opt",
                                                                       "x86-avoid-SFB",
                                                                       "x86-lvi-load",
                                                                       "removeredundantdebugvalues",
                                                                       "postra-machine-sink",
                                                                       "shrink-wrap",
                                                                       "tailduplication",
                                                                       "post-RA-sched",
                                                                       "livedebugvalues",
                                                                       "stack-frame-layout"});
    const llvm::PassInfo* known = llvm::Pass::lookupPassInfo(pass->getPassID());
    if (known != nullptr && std::ranges::count(kNeedless, std::string_view(known->getPassArgument())) > 0) {
      delete pass;
    } else {
      PassManager::add(pass);
    }
  }
};

// Everything that compiles one module at a time. Setting it up costs more than compiling a small kernel.
class Pipeline {
 public:
  explicit Pipeline(llvm::CodeGenFileType format) : machine_(make_machine()) {
    optimizer_.add(llvm::createTargetTransformInfoWrapperPass(machine_->getTargetIRAnalysis()));
    optimizer_.add(llvm::createScopedNoAliasAAWrapperPass());
    optimizer_.add(llvm::createPromoteMemoryToRegisterPass());
    optimizer_.add(llvm::createEarlyCSEPass());
    optimizer_.add(llvm::createCFGSimplificationPass());
    optimizer_.add(llvm::createLICMPass());
    optimizer_.add(llvm::createEarlyCSEPass());
    optimizer_.add(llvm::createDeadCodeEliminationPass());
    ensure(!machine_->addPassesToEmitFile(emitter_, stream_, nullptr, format), "LLVM can emit x86 code");
  }

  void optimize(llvm::Module& module) {
    LLVMSetTarget(llvm::wrap(&module), kTriple);
    module.setDataLayout(machine_->createDataLayout());
    optimizer_.run(module);
  }

  std::vector<char> emit(llvm::Module& module) {
    output_.clear();
    emitter_.run(module);
    return {output_.begin(), output_.end()};
  }

 private:
  std::unique_ptr<llvm::TargetMachine> machine_;
  llvm::SmallVector<char, 0> output_;
  llvm::raw_svector_ostream stream_{output_};
  llvm::legacy::PassManager optimizer_;
  LeanPasses emitter_;
};

// Pipelines that are not in use. They hold nothing that a later result depends on.
class IdlePipelines {
 public:
  // Never destroyed: LLVM's own statics may be gone by then, and another thread may still be compiling.
  static IdlePipelines& of_process() {
    static auto* const idle = new IdlePipelines;
    return *idle;
  }

  Pipeline* take() {
    if (const std::lock_guard lock(mutex_); !pipelines_.empty()) return pipelines_.pop_back_val();
    return new Pipeline(llvm::CodeGenFileType::ObjectFile);
  }

  void give_back(Pipeline* pipeline) {
    const std::lock_guard lock(mutex_);
    pipelines_.push_back(pipeline);
  }

 private:
  std::mutex mutex_;
  llvm::SmallVector<Pipeline*> pipelines_;
};

Function::Listing list(const llvm::Module& module) {
  Function::Listing listing;
  llvm::raw_string_ostream stream(listing.llvm_ir);
  module.print(stream, nullptr);
  const std::unique_ptr<llvm::Module> copy = llvm::CloneModule(module);
  Pipeline printer(llvm::CodeGenFileType::AssemblyFile);
  const std::vector<char> assembly = printer.emit(*copy);
  listing.assembly.assign(assembly.begin(), assembly.end());
  return listing;
}

}  // namespace

CodeImage Function::compile(Listing* listing) {
  ensure(!state_->fingerprint.empty() && !state_->compiled, "a function is finished, and then compiled once");
  state_->compiled = true;
  std::string problems;
  llvm::raw_string_ostream stream(problems);
  if (llvm::verifyModule(state_->module, &stream)) fail(ErrorKind::Internal, "a kernel is malformed: {}", problems);
  state_->context.setDiagnosticHandler(std::make_unique<RaiseErrors>());

  Pipeline* pipeline = IdlePipelines::of_process().take();
  std::vector<char> object;
  try {
    pipeline->optimize(state_->module);
    if (listing != nullptr) *listing = list(state_->module);
    object = pipeline->emit(state_->module);
  } catch (...) {
    // LLVM's passes were left halfway, unfit even to be destroyed, so the pipeline and the module are abandoned.
    const State* abandoned = state_.release();
    state_ = std::make_unique<State>(abandoned->target);
    throw;
  }
  IdlePipelines::of_process().give_back(pipeline);
  return link(object);
}

}  // namespace spotweld::cpu
