<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="stampede-harness">
{%- for scenario in report.scenarios %}
  {%- let errors = usize::from(scenario.verdict == Verdict::NotRun) %}
  <testsuite name="{{ scenario.name }}" tests="{{ scenario.judged_gates().len() + errors }}" failures="{{ scenario.failures() }}" errors="{{ errors }}" time="{{ scenario.seconds() }}">
    {%- for gate in scenario.judged_gates() %}
    <testcase classname="{{ scenario.name }}" name="{{ gate.scope() }}: {{ gate.gate }}">
      {%- if gate.has_failed() %}<failure message="measured {{ gate.shown }}"/>
      {%- else if gate.judgement.ruling != Ruling::Held %}<skipped message="{{ gate.shown }}"/>{% endif -%}
    </testcase>
    {%- endfor %}
    {%- if errors > 0 %}
    <testcase classname="{{ scenario.name }}" name="run"><error message="{{ scenario.headline() }}">{{ scenario.notes.join("\n") }}</error></testcase>
    {%- endif %}
    <system-out>{{ scenario.notes.join("\n") }}</system-out>
  </testsuite>
{%- endfor %}
</testsuites>

