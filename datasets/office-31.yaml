# Images and labels: Kate Saenko, Brian Kulis, Mario Fritz and Trevor Darrell (ECCV 2010).
format: 1
description: 31 office objects from Amazon, a DSLR and a webcam.
sets:
  - name: Office-31
    layouts:
      - reader: folders
        at: [office31, office, Original_images]
    by-hand: amazon, dslr and webcam (https://faculty.cc.gatech.edu/~judy/domainadapt/)
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
